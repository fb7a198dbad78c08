"""Records what a tool changes in the data that it is given, so that a replay can change it too.

shapes      which values are data, and a snapshot of them
watch       whether data is still as a snapshot has it
clients     what marks a client or a credential
encoding    data as JSON that keeps its types
edits       the difference between two snapshots, and how a replay applies it
ordering    the edits whose order matters
tracker     which call made which edit
stepping    when a call's own code runs
ambiguous   the edits whose call is not certain
sharing     the containers that several sessions are given
carry_over  the edits that a stopped turn leaves to the next
"""
