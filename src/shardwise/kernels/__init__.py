"""The ops that Shardwise adds to ATen."""
