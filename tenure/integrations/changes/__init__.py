"""Records what a tool changes in the data that it is given, so that a replay can change it too.

shapes      which values are data, and a snapshot of them
encoding    data as JSON that keeps its types
edits       the difference between two snapshots, and how a replay applies it
tracker     which call made which edit
doubts      the edits for which that is not certain
"""
