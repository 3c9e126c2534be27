"""Ways to steer a model toward a concept, behind the one interface `base.Method`."""
