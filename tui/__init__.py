"""Present traces and states. The modules named `*_text` make plain lines, which `trace show` prints too."""
