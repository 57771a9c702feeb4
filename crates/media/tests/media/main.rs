mod decoding;
mod fetching;
mod tiling;
