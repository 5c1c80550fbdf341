//! `hibernal init`, `flash`, `configure` and `kubeconfig`, checked with other programs and without a boot.

mod flashing;
mod identities;
mod small_image;
mod workstation;
