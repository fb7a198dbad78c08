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
