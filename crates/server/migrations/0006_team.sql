-- All that was stored before there were users belongs to the first one.
CREATE TABLE users (
    name TEXT PRIMARY KEY,
    role TEXT NOT NULL
);
INSERT INTO users (name, role) VALUES ('admin', 'admin');

-- A revoked token keeps its row, so that it cannot be given again.
CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    -- SHA-256, in hex.
    digest TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    expires_at BIGINT,
    revoked_at BIGINT
);

ALTER TABLE runs ADD COLUMN user_name TEXT NOT NULL DEFAULT 'admin';
ALTER TABLE runs ADD COLUMN logs_removed_at BIGINT;
CREATE INDEX runs_with_logs ON runs (finished_at) WHERE logs_removed_at IS NULL;
ALTER TABLE secrets ADD COLUMN user_name TEXT NOT NULL DEFAULT 'admin';
ALTER TABLE fleets ADD COLUMN user_name TEXT NOT NULL DEFAULT 'admin';
-- 1 if its hosts are reached with its own keys alone.
ALTER TABLE fleets ADD COLUMN is_confined BIGINT NOT NULL DEFAULT 0;

CREATE TABLE events (
    id BIGINT PRIMARY KEY,
    -- The same for two tries at recording one event.
    occasion TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL
);

-- The last event that each webhook has been told of, by the digest of its URL.
CREATE TABLE webhooks (
    digest TEXT PRIMARY KEY,
    last_event BIGINT NOT NULL
);

-- The latest of each fleet.
CREATE TABLE check_reports (
    fleet TEXT PRIMARY KEY,
    report TEXT NOT NULL
);
