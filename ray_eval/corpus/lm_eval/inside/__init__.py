"""What runs in lm-eval's own process. Nothing else imports lm-eval."""
