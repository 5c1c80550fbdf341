//! `hibernal init`, `flash`, `configure` and `kubeconfig`, checked with other programs and without a boot.

mod administration;
mod flashing;
mod identities;
mod inventory;
mod small_image;
mod workstation;
