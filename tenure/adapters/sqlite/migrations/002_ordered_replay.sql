-- Version 2 adds event types and payload fields that a release of version 1 would misread.
-- The stored events stay as they are. The new number keeps such a release out.

-- The head of a deleted session moves here, under a keyed hash of its tenant and id.
CREATE TABLE tombstones (
    digest TEXT PRIMARY KEY,
    epoch  INTEGER NOT NULL,
    batch  TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE tombstone_secret (secret BLOB NOT NULL);
INSERT INTO tombstone_secret VALUES (randomblob(32));

-- Which store this is, and the number of its last commit, to compare with the home's watermark.
CREATE TABLE position (id BLOB NOT NULL, commits INTEGER NOT NULL);
INSERT INTO position VALUES (randomblob(16), EXISTS (SELECT * FROM heads));

ALTER TABLE sessions ADD COLUMN app_version TEXT;
ALTER TABLE sessions ADD COLUMN substate TEXT;

-- With the index of states, this finds all that waits in a tenant.
CREATE INDEX sessions_left_waiting ON sessions (tenant, queued, pending, state)
WHERE (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0;

CREATE INDEX sessions_by_time ON sessions (tenant, updated_at);

-- The search index. A commit only adds its session to the backlog.
CREATE TABLE search_backlog (
    tenant  TEXT NOT NULL,
    session TEXT NOT NULL,
    PRIMARY KEY (tenant, session)
) WITHOUT ROWID;
INSERT INTO search_backlog SELECT tenant, session FROM heads WHERE last_seq > 0;

-- An entry with no tenant has been dropped, and its terms are still to be erased.
CREATE TABLE search_entries (
    id      INTEGER PRIMARY KEY,
    tenant  TEXT,
    session TEXT,
    seq     INTEGER NOT NULL,
    terms   TEXT NOT NULL,
    UNIQUE (tenant, session)
);

CREATE VIRTUAL TABLE search_terms
USING fts5(terms, content = search_entries, content_rowid = id, detail = none, columnsize = 0);
INSERT INTO search_terms (search_terms, rank) VALUES ('secure-delete', 1);

CREATE TABLE search_endings (
    tenant   TEXT NOT NULL,
    session  TEXT NOT NULL,
    outcome  TEXT NOT NULL,
    ended_at REAL NOT NULL,
    PRIMARY KEY (tenant, session, outcome, ended_at)
) WITHOUT ROWID;
CREATE INDEX search_endings_by_time ON search_endings (tenant, outcome, ended_at);

CREATE TABLE search_decisions (
    tenant     TEXT NOT NULL,
    session    TEXT NOT NULL,
    seq        INTEGER NOT NULL,
    decided_at REAL NOT NULL,
    decision   TEXT NOT NULL,
    words      TEXT NOT NULL,
    PRIMARY KEY (tenant, session, seq)
) WITHOUT ROWID;
CREATE INDEX search_decisions_by_time ON search_decisions (tenant, decided_at);

-- A schedule's row is open too, and is found by its name.
DROP INDEX records_open;
-- Open items are listed oldest first. Unlike a JSON function, this takes any body, even a damaged one.
CREATE INDEX records_open ON records (
    tenant, CAST(substr(body, instr(body, CAST(',"requested_at":' AS BLOB)) + 16, 24) AS REAL),
    session, id
) WHERE open AND kind = 'items';
CREATE INDEX records_schedules ON records (tenant, id, session) WHERE open AND kind = 'schedules';

-- The changes to what extensions may do: their grants, and the rest of their audit trail.
CREATE TABLE access_log (seq INTEGER PRIMARY KEY, body BLOB NOT NULL);

-- Each host's count of a shared limit's recent calls, which keeps `per_minute` across restarts.
CREATE TABLE rate_notes (
    name    TEXT NOT NULL,
    host    TEXT NOT NULL,
    body    BLOB NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (name, host)
) WITHOUT ROWID;
