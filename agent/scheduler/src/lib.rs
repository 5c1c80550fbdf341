//! Decides when operators swap out and wake.
