"""Turning text into token shards."""
