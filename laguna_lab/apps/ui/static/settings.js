// Reads the controls of settings_panel.py, and keeps what a visitor changed in this browser's own storage.
window.lagunaSettings = (() => {
  const KEY = "laguna-lab settings", VERSION = 1; // {version, models: {a model's name: {a setting: its value}}}
  let model = "";

  function stored() {
    try {
      return JSON.parse(localStorage[KEY]) ?? {};
    } catch {
      return {};
    }
  }

  function models() {
    const { version, models } = stored();
    return version === VERSION ? { ...models } : {};
  }

  function write(settings) {
    if (!model || stored().version > VERSION) return; // leave a later release's settings alone
    try {
      localStorage[KEY] = JSON.stringify({ version: VERSION, models: { ...models(), [model]: settings } });
    } catch {
      // The storage is full or off. The list of chats says so, since chats matter more.
    }
  }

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
    if (name) write({ ...models()[model], [name]: value ?? target.value });
  });

  return {
    shown,
    read: () => JSON.stringify(models()),
    belongTo: (name) => void (model = name),
    forget: () => write(undefined),
  };
})();
