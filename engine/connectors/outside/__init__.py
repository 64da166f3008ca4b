"""What a real connector finds in place of the clock, the operating system's threads, sockets, NIXL and the stores."""
