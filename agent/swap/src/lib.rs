//! Moves pages to and from the sled store.
