-- One row: the cluster that this catalog is of. Its repository and its nodes hold the same id.
CREATE TABLE cluster (
    tenant_id TEXT PRIMARY KEY REFERENCES tenants (id),
    id        TEXT NOT NULL,
    -- JSON: new, upgraded (it had nodes before it had an id) or confirmed (a node has found the id in the repository).
    origin    TEXT NOT NULL
);
