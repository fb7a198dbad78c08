-- Version 2 adds event types and payload fields that a release of version 1 would misread.
-- The tables and the stored events stay as they are.
--
-- A host checks the version only at its start, and one that was frozen or cut off during the
-- migration may come back. So this takes away what it needs to load, prune or own a session.
-- It may still add to a log that it has in memory, until a new host takes that session over.

ALTER VIEW tenure.members RENAME TO members_v2; -- Each load of a session begins by reading it.
ALTER FUNCTION tenure.prune RENAME TO prune_v2;

-- With a lease, an old host would keep its sessions from the hosts that can run them. With a good
-- probe, it would stay ready. It takes this error code for an outage, and reports the message.
CREATE FUNCTION tenure.refuse_old_host() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE =
        'the database was migrated to schema version 2, so this host must be stopped and upgraded';
END
$$;

CREATE TRIGGER refuse_old_host BEFORE INSERT ON tenure.hosts FOR EACH ROW
WHEN (current_setting('tenure.schema_version', true) IS DISTINCT FROM '2')
EXECUTE FUNCTION tenure.refuse_old_host();

CREATE TRIGGER refuse_old_host BEFORE INSERT ON tenure.probes FOR EACH ROW
WHEN (current_setting('tenure.schema_version', true) IS DISTINCT FROM '2')
EXECUTE FUNCTION tenure.refuse_old_host();
