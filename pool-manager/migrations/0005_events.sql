-- An event is written here in the commit of its change. One task then gives it its id, so ids rise in the order in
-- which readers can see them.
CREATE TABLE unnumbered_events (
    noted_at   BIGINT NOT NULL,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id) ON DELETE CASCADE,
    sandbox_id TEXT,
    -- Both JSON.
    kind       TEXT NOT NULL,
    data       TEXT NOT NULL
);
CREATE INDEX unnumbered_events_order ON unnumbered_events (noted_at);

CREATE TABLE events (
    -- No less than the time at which it was given, so ids go on rising after the table has been emptied.
    id         BIGINT PRIMARY KEY,
    noted_at   BIGINT NOT NULL,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id) ON DELETE CASCADE,
    sandbox_id TEXT,
    kind       TEXT NOT NULL,
    data       TEXT NOT NULL
);
CREATE INDEX events_tenant ON events (tenant_id, id);
CREATE INDEX events_sandbox ON events (sandbox_id, id);

CREATE TABLE webhooks (
    id         TEXT PRIMARY KEY,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id) ON DELETE CASCADE,
    url        TEXT NOT NULL,
    -- JSON. An empty list means all.
    kinds      TEXT NOT NULL,
    -- Encrypted.
    secret     TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX webhooks_tenant ON webhooks (tenant_id);

-- The events that a webhook has yet to take.
CREATE TABLE deliveries (
    webhook_id TEXT NOT NULL REFERENCES webhooks (id) ON DELETE CASCADE,
    event_id   BIGINT NOT NULL REFERENCES events (id) ON DELETE CASCADE,
    tenant_id  TEXT NOT NULL REFERENCES tenants (id) ON DELETE CASCADE,
    attempts   BIGINT NOT NULL,
    -- NULL once it has been given up.
    due_at     BIGINT,
    failure    TEXT,
    PRIMARY KEY (webhook_id, event_id)
);
CREATE INDEX deliveries_due ON deliveries (webhook_id, due_at);
CREATE INDEX deliveries_event ON deliveries (event_id);
