"""Several hosts on one store: who is there, whose a session is, and how calls and news reach them.

Nothing here bears on safety, which rests on the conditional append. A wrong belief about another
host costs time or a confirmation, never a second writer.
"""
