"""Several hosts on one store: who is there, who owns a session, and how calls and events travel.

Nothing here bears on safety, which rests on the conditional append. A wrong belief about another
host costs time or a confirmation, never a second writer.
"""
