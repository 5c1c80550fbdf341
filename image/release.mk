# What people download. docs/boards.md describes these targets.
