//! Signed bundles and the content-addressed module store.
