"""What every other folder builds on: errors, records, the model file and safe writing."""
