const menus = [...document.querySelectorAll("#filters select")];
function filter() {
  const crops = [...document.querySelectorAll("#crops figure")];
  for (const crop of crops) {
    crop.hidden = menus.some(menu => menu.selectedIndex && menu.value !== crop.dataset[menu.name]);
  }
  document.getElementById("shown").textContent = crops.filter(crop => !crop.hidden).length;
}
for (const menu of menus) menu.addEventListener("change", filter);
