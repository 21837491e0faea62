# The paper's big model on WMT14 English-German. The full run has not been made.
extends: [wmt14-en-de-base, big]
