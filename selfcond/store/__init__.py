"""The response store: Arrow files that scoring memory-maps. docs/reference.md describes the format.

A run starts at `ResponseSource` in `source.py`. `key.py` names the model's entry in the store (`folder.py`),
and `lookup.py` finds its shards (`shard.py`) and has the missing responses computed.
"""
