-- One more kind of template: function. No client sees it, and each of its builds is a version.

-- Whether pool_size is only a minimum.
ALTER TABLE tags ADD COLUMN pool_grows BIGINT NOT NULL DEFAULT 0;

CREATE TABLE functions (
    id           TEXT PRIMARY KEY REFERENCES templates (id) ON DELETE CASCADE,
    tenant_id    TEXT NOT NULL REFERENCES tenants (id),
    name         TEXT NOT NULL,
    -- name-tenant, as in its host name. Either may have a dash, so two functions could make the same.
    label        TEXT NOT NULL UNIQUE,
    -- JSON.
    settings     TEXT NOT NULL,
    -- JSON: each version's share.
    traffic      TEXT NOT NULL,
    -- JSON: the versions that have had traffic, and were not rolled back from.
    served       TEXT NOT NULL,
    last_version BIGINT NOT NULL,
    created_at   BIGINT NOT NULL
);

CREATE TABLE function_versions (
    tenant_id    TEXT NOT NULL REFERENCES tenants (id),
    function_id  TEXT NOT NULL REFERENCES functions (id) ON DELETE CASCADE,
    number       BIGINT NOT NULL,
    build_id     TEXT NOT NULL UNIQUE REFERENCES builds (id) ON DELETE CASCADE,
    -- JSON.
    program      TEXT NOT NULL,
    env          TEXT NOT NULL,
    secret_names TEXT NOT NULL,
    -- Base64 of their JSON, encrypted.
    secrets      TEXT NOT NULL,
    -- JSON: what changes when it is ready. NULL once that is done.
    rollout      TEXT,
    PRIMARY KEY (function_id, number)
);

CREATE TABLE schedules (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    function_id TEXT NOT NULL REFERENCES functions (id) ON DELETE CASCADE,
    -- JSON, as in the function's settings.
    schedule    TEXT NOT NULL,
    due_at      BIGINT NOT NULL,
    -- The schedule's hash, since an index cannot hold a long one.
    digest      TEXT NOT NULL,
    PRIMARY KEY (function_id, digest)
);
CREATE INDEX schedules_due ON schedules (due_at);

CREATE TABLE invocations (
    id              TEXT PRIMARY KEY,
    tenant_id       TEXT NOT NULL REFERENCES tenants (id),
    function_id     TEXT NOT NULL REFERENCES functions (id) ON DELETE CASCADE,
    -- queued, running, succeeded or failed
    status          TEXT NOT NULL,
    -- NULL follows the traffic.
    version         BIGINT,
    schedule        TEXT,
    idempotency_key TEXT,
    -- JSON.
    attempts        TEXT NOT NULL,
    attempts_left   BIGINT NOT NULL,
    due_at          BIGINT NOT NULL,
    -- From when on it no longer waits for an instance.
    expires_at      BIGINT NOT NULL,
    created_at      BIGINT NOT NULL,
    ended_at        BIGINT,
    -- JSON: the request, and the program's last reply.
    message         TEXT NOT NULL,
    result          TEXT,
    UNIQUE (function_id, idempotency_key)
);
CREATE INDEX invocations_pending ON invocations (status, function_id, due_at) WHERE ended_at IS NULL;
CREATE INDEX invocations_listed ON invocations (function_id, status, created_at);
CREATE INDEX invocations_ended ON invocations (ended_at) WHERE ended_at IS NOT NULL;

-- A batch of a function's log. Lines are counted from 0.
CREATE TABLE function_logs (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    function_id TEXT NOT NULL REFERENCES functions (id) ON DELETE CASCADE,
    first_line  BIGINT NOT NULL,
    next_line   BIGINT NOT NULL,
    -- A JSON array.
    lines       TEXT NOT NULL,
    PRIMARY KEY (function_id, next_line)
);

CREATE TABLE function_minutes (
    tenant_id   TEXT NOT NULL REFERENCES tenants (id),
    function_id TEXT NOT NULL REFERENCES functions (id) ON DELETE CASCADE,
    minute      BIGINT NOT NULL,
    version     BIGINT NOT NULL,
    -- JSON.
    tally       TEXT NOT NULL,
    PRIMARY KEY (function_id, minute, version)
);
CREATE INDEX function_minutes_age ON function_minutes (minute);

-- A signature cannot be checked against a hash, so the secret is stored: as base64, encrypted.
CREATE TABLE access_keys (
    id         TEXT PRIMARY KEY,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id),
    name       TEXT NOT NULL,
    secret     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX access_keys_tenant ON access_keys (tenant_id);
