//! Answers as a node gives them.
