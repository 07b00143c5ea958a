"""The draw in XLA, on which each operation's XLA form builds. `plain` defines its tokens; the rest need no sort.

It is written for a vocabulary that may be split over devices; one device is the case of a single shard.
"""
