"""Finding experts on a Ray cluster. Nothing else imports Ray."""

from selfcond.distributed.cluster import Cluster

__all__ = ["Cluster"]
