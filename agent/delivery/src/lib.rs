//! Downloads, sideloading, and installing and rolling back bundles.
