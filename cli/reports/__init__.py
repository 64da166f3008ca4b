"""What the commands print: styled lines and tables, and the reports of `trace replay` and `trace show`."""
