"""The one planner: where a unit's pods go, and who must make way for them.

`search` compares whole plans. For each member it takes a node with free room, or else the best of
`candidates`, on which `victims` has chosen among the pods that `evictable` lets go. `trimming`
then gives back the victims that the whole plan can do without.
"""
