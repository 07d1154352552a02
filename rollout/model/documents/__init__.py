"""What the service layer returns. Dumped as JSON, each is a command's `--json` document."""
