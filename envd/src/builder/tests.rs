//! Orders carried out on folders of the host.
