"""What people decide about masks: the review server, the stored decisions and the audit."""
