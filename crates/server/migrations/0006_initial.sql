-- Only BIGINT and TEXT, which SQLite and PostgreSQL treat alike. Times are milliseconds since the
-- Unix epoch. Columns named sealed_* are encrypted; other structured values are JSON.

CREATE TABLE fleets (
    name TEXT PRIMARY KEY,
    origin TEXT,
    sealed_spec TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    user_name TEXT NOT NULL DEFAULT 'admin',
    -- 1 if its hosts are reached with its own keys alone.
    is_confined BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    fleet TEXT NOT NULL REFERENCES fleets (name),
    number BIGINT NOT NULL,
    -- Which entry of the fleet's ssh_config this is.
    account TEXT NOT NULL,
    inventory TEXT
);
CREATE INDEX hosts_by_fleet ON hosts (fleet);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    backend TEXT NOT NULL,
    sealed_submission TEXT NOT NULL,
    submitted_at BIGINT NOT NULL,
    user_stop TEXT,
    finished_at BIGINT,
    -- The run as the API shows it, from when it finished.
    summary TEXT,
    user_name TEXT NOT NULL DEFAULT 'admin',
    logs_removed_at BIGINT
);
CREATE INDEX runs_by_name ON runs (name, submitted_at);
CREATE INDEX runs_by_time ON runs (submitted_at);
CREATE UNIQUE INDEX unfinished_runs_by_name ON runs (name) WHERE finished_at IS NULL;

CREATE TABLE attempts (
    run_id TEXT NOT NULL REFERENCES runs (id),
    number BIGINT NOT NULL,
    placement TEXT NOT NULL,
    sealed_peer_key TEXT NOT NULL,
    placed_at BIGINT NOT NULL,
    -- Set once an attempt has failed, all its jobs are over, and it is to be followed by another.
    outcome TEXT,
    PRIMARY KEY (run_id, number)
);

CREATE TABLE jobs (
    run_id TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    node_rank BIGINT NOT NULL,
    state TEXT NOT NULL,
    PRIMARY KEY (run_id, attempt, node_rank),
    FOREIGN KEY (run_id, attempt) REFERENCES attempts (run_id, number)
);

CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    sealed_value TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    user_name TEXT NOT NULL DEFAULT 'admin'
);

-- One row. The id is in the tags of everything that this server makes in a cloud.
CREATE TABLE identity (
    only_row BIGINT PRIMARY KEY,
    server_id TEXT NOT NULL
);

-- A cloud fleet, from before its first call until all that it had is known to be gone. A fleet and
-- the one that it replaces have the same name.
CREATE TABLE rentals (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    sealed_state TEXT NOT NULL
);

-- What is held against a host of any fleet: a cordon, or a check that it has yet to have. Most hosts
-- have no row.
CREATE TABLE standings (
    host TEXT PRIMARY KEY,
    state TEXT NOT NULL
);

-- What a scheduler has been asked for, from before it is asked until all of it has been given back.

CREATE TABLE allocations (
    id TEXT PRIMARY KEY,
    sealed_request TEXT NOT NULL,
    sealed_progress TEXT NOT NULL
);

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

CREATE INDEX runs_with_logs ON runs (finished_at) WHERE logs_removed_at IS NULL;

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
