"""`tenure chaos`: real processes under load and faults, and then the checker.

An `Arena` starts `victim` processes and signals them. Each victim runs a host, its callers, and
the faults that need to be inside it. All of them write what they see to one `FileWitness`.
"""
