-- Two more kinds of template: built (it has had a build from an image or a template) and derived (a create made it of
-- an image or of a size, and no client sees it).

-- The build that a derived template was made of, and goes with.
ALTER TABLE templates ADD COLUMN parent_build_id TEXT;

-- JSON: what the client asked for when it opened the build. NULL for a build that was ready at once.
ALTER TABLE builds ADD COLUMN wish TEXT;
-- JSON: what a create may do with it.
ALTER TABLE builds ADD COLUMN traits TEXT NOT NULL DEFAULT '{}';
ALTER TABLE builds ADD COLUMN started_at BIGINT;
-- JSON: why it failed.
ALTER TABLE builds ADD COLUMN failure TEXT;
-- The step that it had reached when its log was last stored.
ALTER TABLE builds ADD COLUMN step TEXT;
CREATE INDEX builds_snapshot ON builds (snapshot_id);

-- When the build was started, or the tag assigned. Of two claims on a tag, the later one wins.
ALTER TABLE tags ADD COLUMN claimed_at BIGINT NOT NULL DEFAULT 0;
CREATE INDEX tags_build ON tags (build_id);

-- As a runner last reported. A node may evict a snapshot, and then it reports it no more.
ALTER TABLE snapshots ADD COLUMN stored_bytes BIGINT NOT NULL DEFAULT 0;
-- When a runner said that a deleted snapshot has left the repository.
ALTER TABLE snapshots ADD COLUMN removed_at BIGINT;
CREATE INDEX snapshots_doomed ON snapshots (id) WHERE deleted_at IS NOT NULL AND removed_at IS NULL;

-- A batch of a build's log. Entries are counted from 0.
CREATE TABLE build_logs (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    build_id    TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    first_entry BIGINT NOT NULL,
    next_entry  BIGINT NOT NULL,
    -- A JSON array.
    entries     TEXT NOT NULL,
    PRIMARY KEY (build_id, first_entry)
);
