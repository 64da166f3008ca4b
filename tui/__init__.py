"""The terminal viewer of `trace view`. The modules named `*text` make plain lines, which `trace show` prints too."""
