//! The swap store on real files.

mod damage;
mod full_disk;
mod guest;
mod learned;
mod limits;
mod saving;
mod wear;
