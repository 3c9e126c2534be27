"""Finding experts on a Ray cluster. Nothing else imports this package, or Ray."""
