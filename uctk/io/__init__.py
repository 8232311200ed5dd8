"""Files: finding them, reading them and writing them safely."""
