//! Tag policies, by the rules of Flux's ImagePolicy.
