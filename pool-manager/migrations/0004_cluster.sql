-- What memory that is captured there needs. NULL where a runner has not said.
ALTER TABLE nodes ADD COLUMN platform TEXT;
ALTER TABLE snapshots ADD COLUMN platform TEXT;
-- JSON: open, cordoned, draining or removed.
ALTER TABLE nodes ADD COLUMN standing TEXT NOT NULL DEFAULT '"open"';

-- JSON: the labels that a node has, and those that it must have.
ALTER TABLE nodes ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE templates ADD COLUMN node_labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN node_labels TEXT NOT NULL DEFAULT '{}';

-- Whether its policy tells of a resume or a move whose end is not stored.
ALTER TABLE sandboxes ADD COLUMN unsettled BIGINT NOT NULL DEFAULT 0;
CREATE INDEX sandboxes_unsettled ON sandboxes (id) WHERE unsettled = 1 AND ended_at IS NULL;

CREATE TABLE checkpoints (
    sandbox_id  TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    interval_s  BIGINT NOT NULL,
    due_at      BIGINT NOT NULL,
    -- The last one, and why the attempt after it failed, as JSON.
    snapshot_id TEXT REFERENCES snapshots (id),
    taken_at    BIGINT,
    failure     TEXT
);
CREATE INDEX checkpoints_due ON checkpoints (due_at);

-- The keys of data directories that have been replaced. Another pool manager's directory may still have one.
CREATE TABLE retired_keys (
    hash      TEXT PRIMARY KEY,
    tenant_id TEXT NOT NULL REFERENCES tenants (id)
);
