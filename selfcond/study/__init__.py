"""The parity study, and the baselines that it sets beside self-conditioning."""
