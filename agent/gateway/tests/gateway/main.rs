//! The gateway against a real API server, behind a relay that can cut and stall its connections.

mod elections;
mod equivalence;
mod fence;
mod identity;
mod outages;
mod requests;
mod scale;
mod sleep;
mod support;
mod watches;
