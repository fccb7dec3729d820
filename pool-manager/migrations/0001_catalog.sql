-- Runs unchanged on SQLite and PostgreSQL, so it uses two types only. Times are BIGINT Unix microseconds, and flags
-- are BIGINT 0 or 1. A released migration never changes: its checksum is stored.

-- The id is the tenant's name.
CREATE TABLE tenants (
    id         TEXT PRIMARY KEY,
    -- JSON.
    quotas     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_keys (
    id         TEXT PRIMARY KEY,
    -- SHA-256 in hex. A key is random, so there is nothing for a slow hash to protect.
    hash       TEXT NOT NULL UNIQUE,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    name       TEXT NOT NULL,
    ends_with  TEXT NOT NULL,
    -- The key that made it, which it can outlive. NULL for the key of the data directory.
    created_by TEXT,
    created_at BIGINT NOT NULL
);

CREATE TABLE nodes (
    id         TEXT PRIMARY KEY,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    address    TEXT NOT NULL,
    vmm        TEXT NOT NULL,
    emulated   BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

-- The layers of a snapshot are listed in its manifest.
CREATE TABLE snapshots (
    id         TEXT PRIMARY KEY,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    -- The sandbox that it was taken of, which it can outlive.
    sandbox_id TEXT,
    -- The node that made it, and the VMM that it needs.
    node_id    TEXT NOT NULL REFERENCES nodes (id),
    vmm        TEXT NOT NULL,
    -- JSON.
    durability TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    -- Set while no build refers to it. Its runner is told to remove it.
    deleted_at BIGINT
);
CREATE INDEX snapshots_deleted ON snapshots (deleted_at) WHERE deleted_at IS NOT NULL;

CREATE TABLE templates (
    id         TEXT PRIMARY KEY,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    is_public  BIGINT NOT NULL,
    -- builtin (each runner makes it by itself) or snapshot
    kind       TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL
);

-- How many sandboxes each tenant has created from a template. One total would show tenants each other's activity.
CREATE TABLE spawns (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    template_id TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    total       BIGINT NOT NULL,
    last_at     BIGINT NOT NULL,
    PRIMARY KEY (template_id, tenant_id)
);

CREATE TABLE template_names (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    name        TEXT NOT NULL,
    template_id TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    PRIMARY KEY (tenant_id, name)
);
CREATE INDEX template_names_template ON template_names (template_id);

CREATE TABLE builds (
    id              TEXT PRIMARY KEY,
    tenant_id       TEXT NOT NULL REFERENCES tenants (id),
    template_id     TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    -- waiting, building, ready or error. A ready build has a snapshot.
    status          TEXT NOT NULL,
    snapshot_id     TEXT REFERENCES snapshots (id),
    vcpus           BIGINT NOT NULL,
    memory_mib      BIGINT NOT NULL,
    disk_mib        BIGINT NOT NULL,
    default_user    TEXT NOT NULL,
    default_workdir TEXT,
    created_at      BIGINT NOT NULL,
    finished_at     BIGINT,
    UNIQUE (template_id, snapshot_id)
);

CREATE TABLE tags (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    template_id TEXT NOT NULL REFERENCES templates (id) ON DELETE CASCADE,
    tag         TEXT NOT NULL,
    build_id    TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    -- Warm VMs to keep of whichever build has the tag. NULL follows the settings.
    pool_size   BIGINT,
    created_at  BIGINT NOT NULL,
    PRIMARY KEY (template_id, tag)
);

-- A sandbox can outlive its template, build and parent, so those ids are history and not foreign keys.
CREATE TABLE sandboxes (
    id                    TEXT PRIMARY KEY,
    tenant_id             TEXT NOT NULL REFERENCES tenants (id),
    template_id           TEXT NOT NULL,
    build_id              TEXT NOT NULL,
    parent_id             TEXT,
    -- running, paused or ended
    state                 TEXT NOT NULL,
    -- The epoch of its newest placement.
    epoch                 BIGINT NOT NULL,
    vcpus                 BIGINT NOT NULL,
    memory_mib            BIGINT NOT NULL,
    disk_mib              BIGINT NOT NULL,
    default_user          TEXT NOT NULL,
    default_workdir       TEXT,
    -- In the clear, since connect returns it and signatures are made from it.
    envd_token            TEXT,
    -- A JSON object.
    metadata              TEXT NOT NULL,
    -- JSON, with the traffic token in the clear.
    network               TEXT NOT NULL,
    -- Of the outbound rules in that, for comparing with what its runner reports.
    egress_digest         BIGINT NOT NULL,
    -- JSON: what its deadline does, and how long its pauses are kept.
    policy                TEXT NOT NULL,
    -- JSON: the newest status that its runner has told.
    status                TEXT NOT NULL,
    -- When it reads as gone, and until when it counts against its tenant's quota, worked out from those two.
    gone_at               BIGINT,
    seated_until          BIGINT,
    started_at            BIGINT NOT NULL,
    ended_at              BIGINT,
    -- JSON.
    end_reason            TEXT
);
CREATE INDEX sandboxes_listed ON sandboxes (tenant_id, started_at, id) WHERE ended_at IS NULL;
CREATE INDEX sandboxes_ended ON sandboxes (ended_at) WHERE ended_at IS NOT NULL;

-- The metadata again, a pair to a row: the two databases share no way to filter by JSON.
CREATE TABLE sandbox_labels (
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    name       TEXT NOT NULL,
    value      TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, name)
);

-- One stay of a sandbox on a node, from a snapshot. At most the newest has not ended.
CREATE TABLE placements (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    sandbox_id  TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    epoch       BIGINT NOT NULL,
    node_id     TEXT NOT NULL REFERENCES nodes (id),
    snapshot_id TEXT NOT NULL,
    started_at  BIGINT NOT NULL,
    ended_at    BIGINT,
    PRIMARY KEY (sandbox_id, epoch)
);
CREATE INDEX placements_open ON placements (node_id) WHERE ended_at IS NULL;

CREATE TABLE idempotency_keys (
    tenant_id    TEXT NOT NULL REFERENCES tenants (id),
    name         TEXT NOT NULL,
    request_hash TEXT NOT NULL,
    sandbox_id   TEXT NOT NULL UNIQUE REFERENCES sandboxes (id) ON DELETE CASCADE,
    created_at   BIGINT NOT NULL,
    PRIMARY KEY (tenant_id, name)
);
