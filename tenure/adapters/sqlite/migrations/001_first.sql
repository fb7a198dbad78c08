-- The truth: each session's log, and where it ends.

CREATE TABLE heads (
    tenant   TEXT NOT NULL,
    session  TEXT NOT NULL,
    epoch    INTEGER NOT NULL,
    last_seq INTEGER NOT NULL,
    owner    TEXT,
    batch    TEXT NOT NULL,
    PRIMARY KEY (tenant, session)
) WITHOUT ROWID;

-- With a rowid, so that a commit's events fill neighbouring pages, whatever their sessions.
CREATE TABLE events (
    tenant   TEXT NOT NULL,
    session  TEXT NOT NULL,
    seq      INTEGER NOT NULL,
    type     TEXT NOT NULL,
    body     BLOB NOT NULL,
    checksum INTEGER NOT NULL
);
CREATE UNIQUE INDEX events_in_order ON events (tenant, session, seq);

CREATE TABLE damaged_events (tenant, session, seq, type, body, checksum);

CREATE TABLE host_log (seq INTEGER PRIMARY KEY, body BLOB NOT NULL);

CREATE TABLE tokens (digest TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE probes (id INTEGER PRIMARY KEY, count INTEGER NOT NULL);

CREATE TABLE projections (name TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE offsets (
    tenant     TEXT NOT NULL,
    session    TEXT NOT NULL,
    projection TEXT NOT NULL,
    seq        INTEGER NOT NULL,
    PRIMARY KEY (tenant, session, projection)
) WITHOUT ROWID;

CREATE TABLE dead_letters (
    tenant     TEXT NOT NULL,
    session    TEXT NOT NULL,
    projection TEXT NOT NULL,
    seq        INTEGER NOT NULL,
    error      TEXT NOT NULL,
    PRIMARY KEY (tenant, session, projection, seq)
) WITHOUT ROWID;

-- Derived: everything below can be made again from the events.

CREATE TABLE sessions (
    tenant     TEXT NOT NULL,
    session    TEXT NOT NULL,
    state      TEXT NOT NULL,
    agent      TEXT NOT NULL,
    turns      INTEGER NOT NULL,
    queued     INTEGER NOT NULL,
    pending    INTEGER NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    archived   INTEGER NOT NULL,
    active     INTEGER NOT NULL,
    wake_at    REAL,
    metadata   BLOB NOT NULL,
    PRIMARY KEY (tenant, session)
) WITHOUT ROWID;
CREATE INDEX sessions_active ON sessions (tenant, session) WHERE active;
CREATE INDEX sessions_by_wake ON sessions (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX sessions_not_idle ON sessions (tenant, state) WHERE state != 'IDLE';

CREATE TABLE checkpoints (
    tenant   TEXT NOT NULL,
    session  TEXT NOT NULL,
    seq      INTEGER NOT NULL,
    type     TEXT NOT NULL,
    body     BLOB NOT NULL,
    checksum INTEGER NOT NULL,
    UNIQUE (tenant, session)
);

-- The tables of inputs, turns and items, side by side, so that one statement writes them all.
CREATE TABLE records (
    tenant  TEXT NOT NULL,
    session TEXT NOT NULL,
    kind    TEXT NOT NULL,
    id      TEXT NOT NULL,
    body    BLOB NOT NULL,
    open    INTEGER NOT NULL,
    PRIMARY KEY (tenant, session, kind, id)
) WITHOUT ROWID;
CREATE INDEX records_open ON records (tenant, session, id) WHERE open;
