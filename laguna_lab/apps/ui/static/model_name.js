// On Enter, Gradio's dropdown takes its highlighted choice, which may only contain the typed text: `laguna-xs` would
// become `laguna-xs.2`. So Enter keeps the text, unless the visitor has moved to a choice with the arrow keys.
(() => {
  const inBox = (event) => event.target.matches?.("#model-name input");
  let typed = false;

  addEventListener("input", (event) => (typed ||= inBox(event)), true);
  addEventListener("keydown", (event) => {
    if (!inBox(event) || event.isComposing) return;
    if (event.key === "ArrowUp" || event.key === "ArrowDown") typed = false;
    if (event.key === "Enter" && typed) {
      event.stopPropagation();
      event.target.blur(); // Gradio takes the text when the box loses the focus
    }
  }, true);
})();
