"""The response store: Arrow files that scoring memory-maps. docs/reference.md describes its folders.

A run starts at `ResponseSource` in `source.py`. `key.py` names the model's entry in the store (`folder.py`),
and `lookup.py` finds its shards (`shard.py`) and has the missing responses computed.

Version 1 used another key, which needs every weight on the host. That key is computed only if the store has
a version 1 entry with the same dtype, pooling and sites, and it is then kept in the file `KEY.format1`. The
old entry is read in place, and new sentences go to a version 2 entry. An old shard names no run, so it is
checked by recomputing its longest sentence and up to eight more.
"""
