// Filtering, and opening the attempt that a link points to. The pages can be read without either.
"use strict";

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}
addEventListener("hashchange", openTarget);
openTarget();

const form = document.querySelector("form.filter");
if (form) {
  const items = Array.from(document.querySelectorAll("[data-tags]"), (element) => ({
    element,
    tags: element.dataset.tags.split(" "),
    text: `${element.dataset.name ?? ""} ${element.title} ${element.textContent}`.toLowerCase(),
  }));
  const groups = document.querySelectorAll("[data-group]");

  const filter = () => {
    const words = form.querySelector("input").value.toLowerCase().split(/\s+/).filter(Boolean);
    const tags = Array.from(form.querySelectorAll("select"), (select) => select.value).filter(Boolean);
    let matches = 0;
    for (const item of items) {
      const wanted = tags.every((tag) => item.tags.includes(tag)) && words.every((word) => item.text.includes(word));
      item.element.classList.toggle("unwanted", !wanted);
      matches += wanted;
    }
    for (const group of groups) {
      group.classList.toggle("unwanted", !group.querySelector("[data-tags]:not(.unwanted)"));
    }
    const filtering = words.length + tags.length > 0;
    form.querySelector("output").textContent = filtering && !matches ? "Nothing on this page matches." : "";
  };

  form.addEventListener("input", filter);
  form.addEventListener("change", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", filter); // going back refills the form
  form.hidden = false;
}
