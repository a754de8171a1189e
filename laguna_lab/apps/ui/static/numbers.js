// Guards the number box beside each slider. Gradio would send an emptied box's null, and then silently show the least
// value. Instead, a box that is empty or out of range goes back to its earlier value, and says so.
(() => {
  const earlier = new WeakMap();
  const isValid = (box) => box.value !== "" && !box.validity.rangeUnderflow && !box.validity.rangeOverflow;
  const clearMessage = (input) => input.closest(".block")?.querySelector(".number-problem")?.remove();

  function restore(box) {
    if (isValid(box)) return;
    box.value = earlier.get(box) ?? box.min;
    box.dispatchEvent(new Event("input", { bubbles: true }));
    const label = box.ariaLabel.replace("number input for ", "").replace(/(,| \().*/, "");
    const textContent = `${label} takes a number from ${box.min} to ${box.max}, so it stays at ${box.value}.`;
    const message = Object.assign(document.createElement("p"), { className: "problem number-problem", role: "alert", textContent });
    box.closest(".block").append(message);
  }

  // Listeners of the capture phase run before Gradio's.
  function on(type, listener) {
    document.addEventListener(type, (event) => event.target.type === "number" && listener(event.target, event), true);
  }

  for (const type of ["focus", "change"]) on(type, (box) => isValid(box) && earlier.set(box, box.value));
  on("blur", restore);
  on("keydown", (box, { key }) => key === "Enter" && restore(box));
  on("pointerup", (box, event) => isValid(box) || event.stopPropagation()); // the visitor is still editing
  document.addEventListener("input", ({ target }) => clearMessage(target));
})();
