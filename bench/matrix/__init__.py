"""Each feature of aifei through each interface that reaches it, small and at ten times the size.

`served.py` and `jobs.py` are the two tables of features. `cells.py` measures one feature through one interface, and
`process.py` is the process that it starts for that.
"""
