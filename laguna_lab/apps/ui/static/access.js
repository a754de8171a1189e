// Adds what screen readers miss in Gradio's markup. Gradio redraws its parts, so this runs after each change.
(() => {
  // Without its aria-label, the upload button's name is the words that it shows.
  const mend = () => document.querySelector("#upload button.upload-container")?.removeAttribute("aria-label");

  new MutationObserver(mend).observe(document.body, { childList: true, subtree: true, attributeFilter: ["class"] });
  mend();
})();
