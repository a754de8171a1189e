// Reads the controls of settings_panel.py, and has storage.js keep what a visitor changed.
window.lagunaSettings = (() => {
  let model = ""; // whose settings the controls show

  const write = (settings) => model && lagunaStorage.writeSettings(model, settings);
  const nameOf = (input) => input.closest("[id^='setting-']")?.id.replace("setting-", "");

  // What each control shows now, by name.
  function shown() {
    const inputs = [...document.querySelectorAll("[id^='setting-'] :is(input:not([type=range]), textarea)")];
    return Object.fromEntries(inputs.map((input) => [nameOf(input), input.type === "checkbox" ? input.checked : input.value]));
  }

  // Gradio's own `input` event misses a paste and a backspace.
  document.addEventListener("input", ({ target }) => {
    const name = nameOf(target);
    const value = { checkbox: target.checked, range: target.valueAsNumber, number: target.valueAsNumber }[target.type];
    if (name) write({ ...lagunaStorage.readSettings()[model], [name]: value ?? target.value });
  });

  return {
    shown,
    read: () => JSON.stringify(lagunaStorage.readSettings()),
    belongTo: (name) => void (model = name),
    forget: () => void write(undefined),
  };
})();
